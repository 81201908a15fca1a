"""Mamba's selective scan, in which each entry of the state decays at a rate of its own."""
