"""The link between the parameter that the user holds and the tensor that its layer uses."""
