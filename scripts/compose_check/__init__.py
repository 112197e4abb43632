"""The parts of scripts/check_compose.py. They use only the standard library, so that it runs on any Docker host."""
