"""What each kind of statement means when examples disagree."""
