//! Keeps the library mapped once it is loaded.
//!
//! libdat2 calls through a handle before we can look at it, even one that outlived its adapter.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
