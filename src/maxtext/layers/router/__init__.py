"""The routers, which score the experts of a mixture."""
