"""What runs on a machine of SkyPilot's, which the client reaches only through the job's bucket."""
