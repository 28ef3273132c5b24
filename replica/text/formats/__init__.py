"""How each model family writes tool calls and reasoning, found from its chat template."""
