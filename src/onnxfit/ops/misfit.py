"""The error for a node that does not fit its inputs. Any other error in reading a well-formed node is a bug."""


class MisfitError(ValueError):
    """The node could not run on inputs of these shapes."""
