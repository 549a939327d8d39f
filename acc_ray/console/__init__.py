"""What the web console and the terminal's show and do. Both draw these pages, so they never disagree."""
