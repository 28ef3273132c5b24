"""What a prefix needs beside its blocks to be resumed: a sliding window, or a state's snapshot."""
