"""``"regrow"``: remove rows by growing the subtrees around them again."""
