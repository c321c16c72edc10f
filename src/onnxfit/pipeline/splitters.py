def for_budget(a, b, c):
    return None, None
