import os
import sys

if __name__ == "__main__":
    # `python -m` puts the current directory first, where a user's file would hide a library.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))

    from heldout.cli.main import main

    main()
