"""How one sample is played: in one turn, with an environment, or by an agent."""
