"""How the objects of each library are saved. A module is loaded only after its library is."""
