"""How forests are trained: by cuML or scikit-learn, and by our own grower."""
