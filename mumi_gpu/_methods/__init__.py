"""The unlearning methods, written once for both devices. `base.Method` says what one is."""

from mumi_gpu._methods.base import Method
from mumi_gpu._methods.images import Images
from mumi_gpu._methods.local.method import Local
from mumi_gpu._methods.regrow.method import Regrow

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        Regrow(),
        Local(),
        Images(),
    )
}
DEFAULT_METHOD = Regrow.name
