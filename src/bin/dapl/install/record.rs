//! What an install did that its prefix alone does not tell, kept for the uninstall.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::files::Root;

pub(super) struct Record {
    /// The library's path, as the lines of dat.conf spell it.
    pub(super) library: String,
    pub(super) dat_conf: PathBuf,
    /// The files and folders that were not there before.
    pub(super) created: BTreeSet<PathBuf>,
}

impl Record {
    pub(super) fn read(root: &Root, path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = root.read(path)? else { return Ok(None) };
        let record = serde_json::from_slice(&bytes).ok().as_ref().and_then(Self::from_json);
        let path = root.staged(path);
        record
            .map(Some)
            .with_context(|| format!("{path:?} is damaged: remove it and install again"))
    }

    /// What it means under `prefix`, to which it may have come with a folder that was moved or copied.
    /// `library` is that prefix's own. A copy has no claim on anything outside itself.
    pub(super) fn under(self, root: &Root, prefix: &Path, library: &str) -> Self {
        let old_library = PathBuf::from(&self.library);
        let Some(old_prefix) = old_library.parent().and_then(Path::parent) else { return self };
        if root.are_the_same(old_prefix, prefix) {
            return self;
        }
        let is_copy = root.staged(&old_library).try_exists().unwrap_or(true);
        let new_place = |path: &Path| Some(prefix.join(path.strip_prefix(old_prefix).ok()?));
        let own = |path: PathBuf| new_place(&path).or((!is_copy).then_some(path));
        let created = self.created.into_iter().filter_map(own).collect();
        // A copied link can lead to the original's file.
        let is_shared = |file: &PathBuf| is_copy && root.are_the_same(file, &self.dat_conf);
        match own(self.dat_conf.clone()).filter(|file| !is_shared(file)) {
            Some(dat_conf) => Self { library: self.library, dat_conf, created },
            None => Self { library: library.into(), dat_conf: self.dat_conf, created },
        }
    }

    fn from_json(value: &Value) -> Option<Self> {
        let created = value["created"].as_array()?.iter();
        Some(Self {
            library: value["library"].as_str()?.into(),
            dat_conf: value["dat_conf"].as_str()?.into(),
            created: created.map(|path| path.as_str().map(PathBuf::from)).collect::<Option<_>>()?,
        })
    }

    /// Its paths must be UTF-8.
    pub(super) fn to_bytes(&self) -> Result<Vec<u8>> {
        let Self { library, dat_conf, created } = self;
        let value = json!({ "library": library, "dat_conf": dat_conf, "created": created });
        Ok(serde_json::to_vec_pretty(&value)?)
    }
}
