//! What is particular to this provider. The conformance kit checks what all providers share.

mod node;
mod transfers;
