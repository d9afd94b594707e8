"""`--html`: a run or a comparison as one page that works offline. `docs/html.md` describes both."""

from eqfuse.pages.comparison import comparison_page
from eqfuse.pages.plan import plan_page

__all__ = ["comparison_page", "plan_page"]
