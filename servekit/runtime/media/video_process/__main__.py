"""Answers the requests of child_process.py about the video whose path is the one argument."""

import json
import resource
import sys
from pathlib import Path

BAD_FILE, NO_LIBRARY = 3, 5  # exit statuses
_MAX_MEMORY = 4 * 2**30


def main(path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    import av

    from .decoding import Decoder

    decoder = Decoder(path)
    try:
        for line in sys.stdin:
            command, *arguments = json.loads(line)
            facts, data = getattr(decoder, command)(*arguments)
            print(json.dumps({"facts": facts, "bytes": len(data)}), flush=True)
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except (av.FFmpegError, ValueError, EOFError) as error:
        print(getattr(error, "strerror", None) or error, file=sys.stderr)
        sys.exit(BAD_FILE)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ModuleNotFoundError as missing:
        print(missing, file=sys.stderr)
        sys.exit(NO_LIBRARY)
