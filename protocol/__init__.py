"""What the scheduler, its workers and its clients agree on."""
