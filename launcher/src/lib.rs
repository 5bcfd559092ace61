//! Starts and supervises parallel jobs.
