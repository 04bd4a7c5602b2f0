"""The one worker loop."""
