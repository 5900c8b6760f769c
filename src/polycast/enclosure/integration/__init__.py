"""Taylor models through time: the validated integrator, and the loop around it."""
