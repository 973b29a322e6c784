"""`bitlean serve`: the routes of OpenAI, TEI, Cohere and Jina. All here needs the `serve` extra."""
