"""The supervisor's side of jaxcomm burn. Its programs are in checks/programs/burn."""
