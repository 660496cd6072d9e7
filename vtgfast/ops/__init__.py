"""Each op's checks, registration, autograd and choice of back end."""
