"""All that imports Lightning. Each front end translates its hooks into calls of the runtime."""
