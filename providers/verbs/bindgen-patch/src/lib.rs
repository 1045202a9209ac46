//! The current bindgen, under the version that rdma-sys asks for.

pub use current::*;
