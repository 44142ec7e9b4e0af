"""The search for robust architectures in the RobNet space."""

from art_s2o.search.job import search
from art_s2o.search.result import Candidate, SearchResult

__all__ = ["Candidate", "SearchResult", "search"]
