"""How ranks find each other and talk, with no framework involved."""
