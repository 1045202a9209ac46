//! The file system under an install. Files are replaced whole, never written in place: a reader sees
//! the old one or the new one, and a running program keeps the library that it has mapped.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

const MAX_TEXT_SIZE: u64 = 1 << 20;

/// The folder that stands for `/`. Its methods take absolute paths as programs will see them.
pub(super) struct Root(PathBuf);

impl Root {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Where `path` is now.
    pub(super) fn staged(&self, path: &Path) -> PathBuf {
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Whether it exists. A link whose target has gone does not.
    pub(super) fn exists(&self, path: &Path) -> Result<bool> {
        let path = self.staged(path);
        path.try_exists().with_context(|| format!("cannot read {path:?}"))
    }

    /// Whether both exist, and are one file or folder.
    pub(super) fn are_the_same(&self, one: &Path, other: &Path) -> bool {
        let [one, other] = [one, other].map(|path| self.staged(path).canonicalize().ok());
        one.is_some() && one == other
    }

    /// Those of `path` and its parents that do not exist.
    pub(super) fn missing_parts(&self, path: &Path) -> Vec<PathBuf> {
        let is_missing = |part: &&Path| self.staged(part).symlink_metadata().is_err();
        path.ancestors().take_while(is_missing).map(Path::to_owned).collect()
    }

    /// The bytes of a small file, if it exists.
    pub(super) fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let path = self.staged(path);
        let failed = || format!("cannot read {path:?}");
        let Some(metadata) = if_found(path.metadata()).with_context(failed)? else {
            return Ok(None);
        };
        ensure!(metadata.is_file(), "{path:?} is not a plain file");
        ensure!(metadata.len() <= MAX_TEXT_SIZE, "{path:?} is longer than 1 MiB");
        fs::read(&path).map(Some).with_context(failed)
    }

    pub(super) fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
        let path = self.staged(path);
        replace(&path, bytes, mode, None).with_context(|| format!("cannot write {path:?}"))
    }

    /// What dat.conf holds, which is nothing if it is absent, and the file behind any link.
    pub(super) fn read_dat_conf(&self, path: &Path) -> Result<(Vec<u8>, PathBuf)> {
        let mut file = self.staged(path);
        if file.is_symlink() {
            let target = file.canonicalize().with_context(|| format!("cannot follow {file:?}"))?;
            let root = self.0.canonicalize()?;
            ensure!(target.starts_with(&root), "{file:?} is a link that leads out of {root:?}");
            file = target;
        }
        let bytes = self.read(path)?.unwrap_or_default();
        ensure!(!bytes.contains(&0), "{file:?} is UTF-16, or no text at all: save it as UTF-8");
        Ok((bytes, file))
    }

    /// Gives dat.conf the bytes that `edit` makes of its own. It keeps its owner and its mode.
    /// Returns whether it changed.
    pub(super) fn edit_dat_conf(
        &self,
        path: &Path,
        mut edit: impl FnMut(&[u8]) -> Vec<u8>,
    ) -> Result<bool> {
        let (old, file) = self.read_dat_conf(path)?;
        if edit(&old) == old {
            return Ok(false);
        }
        let failed = || format!("cannot write {file:?}");
        // Another prefix's install may be editing it too. A lock on the file would go with the file.
        let folder =
            File::open(make_folder_for(&file).with_context(failed)?).with_context(failed)?;
        folder.lock().with_context(failed)?;
        let new = edit(&self.read_dat_conf(path)?.0);
        let metadata = if_found(file.metadata()).with_context(failed)?;
        let mode = metadata.as_ref().map_or(0o644, MetadataExt::mode);
        replace(&file, &new, mode, metadata.map(|it| (it.uid(), it.gid()))).with_context(failed)?;
        Ok(true)
    }

    pub(super) fn remove(&self, path: &Path) -> Result<()> {
        let path = self.staged(path);
        if_found(fs::remove_file(&path)).with_context(|| format!("cannot remove {path:?}"))?;
        Ok(())
    }

    /// Removes a file or a folder, unless somebody has put something in it.
    pub(super) fn remove_if_empty(&self, path: &Path) {
        let path = self.staged(path);
        let is_empty_file = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
        // One that is not empty, or has gone already, is no failure.
        _ = if is_empty_file { fs::remove_file(&path) } else { fs::remove_dir(&path) };
    }
}

fn replace(path: &Path, bytes: &[u8], mode: u32, owner: Option<(u32, u32)>) -> io::Result<()> {
    let mut new = tempfile::Builder::new().prefix(".dapl").tempfile_in(make_folder_for(path)?)?;
    new.write_all(bytes)?;
    if let Some((user, group)) = owner {
        fchown(&new, Some(user), Some(group))?;
    }
    new.as_file().set_permissions(Permissions::from_mode(mode))?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    Ok(())
}

/// Makes the folder that `path` is in, and its parents, for everyone to read whatever the umask.
fn make_folder_for(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let missing = Vec::from_iter(folder.ancestors().take_while(|part| !part.exists()));
    for part in missing.into_iter().rev() {
        match fs::create_dir(part) {
            Ok(()) => fs::set_permissions(part, Permissions::from_mode(0o755))?,
            // Another install has just made it.
            Err(_) if part.is_dir() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(folder)
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_that_is_new_is_opened_to_everyone() {
        let site = tempfile::tempdir().unwrap();
        let path = |name| site.path().join(name);
        fs::create_dir(path("private")).unwrap();
        fs::set_permissions(path("private"), Permissions::from_mode(0o700)).unwrap();
        make_folder_for(&path("private/lib/file")).unwrap();
        let mode = |name| path(name).metadata().unwrap().mode() & 0o777;
        assert_eq!(["private", "private/lib"].map(mode), [0o700, 0o755]);
    }
}
