"""`/v1/responses`, without state, as a translation onto the chat path."""
