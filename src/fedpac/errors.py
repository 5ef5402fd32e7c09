"""The errors that FedPAC raises on purpose. Each message names the cause and the cure."""


class FedPACError(Exception):
    """Something that FedPAC can explain went wrong."""


class InputError(FedPACError, ValueError):
    """An argument, a name or a file cannot be used."""


class DivergedError(InputError):
    """Training reached NaN or infinity, so the setting cannot be measured."""


class TooLargeError(InputError):
    """The job cannot fit in memory."""


class AttackError(FedPACError):
    """An attack broke down. That is never taken as evidence of privacy."""
