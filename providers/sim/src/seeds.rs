//! Runs one test under many seeds.

use std::{
    env,
    error::Error,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

const VARIABLE: &str = "DAPL_SEED";

/// Runs `test` with each of `seeds`, or with the one in the environment variable `DAPL_SEED` if
/// that is set. Returns how many it ran.
///
/// # Errors
///
/// The first seed with which `test` panicked or returned an error.
pub fn for_seeds(
    seeds: impl IntoIterator<Item = u64>,
    mut test: impl FnMut(u64) -> Result<(), Box<dyn Error>>,
) -> Result<u64, FailedSeed> {
    let mut run = |count, seed| {
        let cause = match catch_unwind(AssertUnwindSafe(|| test(seed))) {
            Ok(Ok(())) => return Ok(count + 1),
            Ok(Err(error)) => error.to_string(),
            Err(panic) => match panic.downcast::<String>() {
                Ok(message) => *message,
                Err(panic) => panic.downcast_ref().copied().unwrap_or("it panicked").into(),
            },
        };
        Err(FailedSeed { seed: Some(seed), cause })
    };
    let chosen = env::var_os(VARIABLE).unwrap_or_default();
    match chosen.to_string_lossy().trim() {
        "" => seeds.into_iter().try_fold(0, run),
        text => match parse_seed(text) {
            Some(seed) => run(0, seed),
            None => Err(FailedSeed { seed: None, cause: format!("{text:?} is not a number") }),
        },
    }
}

/// Reads a seed, in decimal or after `0x` in hexadecimal.
pub fn parse_seed(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

/// A test failed under [`for_seeds`]. Its message says how to replay that.
pub struct FailedSeed {
    seed: Option<u64>,
    cause: String,
}

impl FailedSeed {
    /// The seed, unless it is `DAPL_SEED` that is malformed.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }
}

impl fmt::Display for FailedSeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seed {
            Some(seed) => write!(f, "{}\nreplay it with {VARIABLE}={seed}", self.cause),
            None => write!(f, "{VARIABLE}: {}", self.cause),
        }
    }
}

/// The same as `Display`, since this is what `unwrap` and a test that returns it show.
impl fmt::Debug for FailedSeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for FailedSeed {}
