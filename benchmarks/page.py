"""Times how long Chromium takes to show each tab of a page that `export html` wrote.

python benchmarks/page.py PAGE.html
"""

import argparse
import sys
import time
from pathlib import Path

from pairs import Spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import chromium

_AFTER_PAINT = "requestAnimationFrame(() => setTimeout(arguments[0]))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{arguments.page.stat().st_size / 1e6:.1f} MB; seconds from a blank tab to the paint:")
    with chromium() as browser:
        for tab in "functions", "branches", "code", "flames":
            times = []
            for _ in range(arguments.rounds):
                browser.get("about:blank")
                start = time.perf_counter()
                browser.get(f"{arguments.page.resolve().as_uri()}#{tab}")
                browser.execute_async_script(_AFTER_PAINT)
                times.append(time.perf_counter() - start)
            print(f"{tab:12}{Spread.of(times)}")


if __name__ == "__main__":
    main()
