"""Tells the program's own exceptions from pymon's, which are swallowed."""


def raised_by_signal_handler(error: BaseException) -> bool:
    """Tell whether the program's own signal handler raised it. Such an error must get through.

    Python calls a handler with the frame that it interrupts, which no other call is given.
    """
    entry = error.__traceback__
    while entry and entry.tb_next:
        interrupted, entry = entry.tb_frame, entry.tb_next
        for value in entry.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)  # A handler may take *args.
            if any(argument is interrupted for argument in arguments):
                return True
    return False
