"""Reading a row of a table as a request, by the columns that a recipe names."""
