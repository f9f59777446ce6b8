"""The parser of user-supplied arrays, labels and headers, which the clients, the indexer and the server all use.

It depends only on numpy: torch, pandas, Polars, Arrow and scipy objects are recognised by duck typing.
Input that cannot be parsed raises a `BadRequest` that names the cause.
"""
