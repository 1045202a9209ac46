//! One ordered stream of events for RDMA programs.
