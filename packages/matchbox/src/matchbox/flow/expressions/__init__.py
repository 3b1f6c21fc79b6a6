"""What each kind of expression, other than a call, means when examples disagree."""
