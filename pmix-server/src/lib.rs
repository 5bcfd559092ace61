//! Answers one node's ranks in PMIx, PMI-1 and PMI-2.
