//! What a pool says about a VMVolume. libvirt cannot annotate a file, so the names of empty files
//! beside the disk do. Both names are stored formats.
//!
//! - The mark says whose the volume is. Its name is the text of a [`VolumeMark`].
//! - A pointer, `banlieue-file-TAG-FORMAT-NAME`, says that the file `NAME` beside it is the disk. A
//!   detached disk needs one if someone has given it another file, as it then has no serial number.

use banlieue_api::identity::volume_tag_in;
use banlieue_provider::{ErrorKind, VolumeMark, bail, unless};

use crate::Result;
use crate::domain::{directory, file_name};
use crate::listing::Listing;
use crate::pool::StoragePool;
use crate::rpc::{Connection, Volume};

/// A volume's disk. The format is never probed, since a guest can make a raw disk look like any other.
#[derive(Clone, Debug, PartialEq)]
pub struct DiskFile {
    pub path: String,
    pub format: String,
}

impl DiskFile {
    /// `path`, if it has a name that we give to this volume's disk.
    pub fn made_for(tag: &str, path: &str) -> Option<Self> {
        let (_, format) = file_name(path).split_once('.')?;
        (volume_tag_in(path) == Some(tag) && ["qcow2", "raw"].contains(&format))
            .then(|| Self { path: path.into(), format: format.into() })
    }

    pub fn pointer_name(&self, tag: &str) -> String {
        format!("banlieue-file-{tag}-{}-{}", self.format, file_name(&self.path))
    }

    fn from_pointer(tag: &str, pointer: &str) -> Option<Self> {
        let rest = file_name(pointer).strip_prefix(&format!("banlieue-file-{tag}-"))?;
        let (format, name) = rest.split_once('-')?;
        Some(Self { path: format!("{}/{name}", directory(pointer)), format: format.into() })
    }
}

/// One volume's marks and pointers.
pub struct Marks<'a> {
    tag: &'a str,
    pub marks: Vec<Volume>,
    pub pointers: Vec<Volume>,
}

impl<'a> Marks<'a> {
    pub fn of(listing: &Listing, tag: &'a str) -> Self {
        let named = |kind: &str| {
            let prefix = format!("banlieue-{kind}-{tag}-");
            listing.volumes().filter(|volume| volume.name.starts_with(&prefix)).cloned().collect()
        };
        Self { tag, marks: named("mark"), pointers: named("file") }
    }

    /// As [`Marks::of`], but fails if one of them cannot be read.
    pub fn checked(listing: &Listing, tag: &'a str) -> Result<Self> {
        let all = Self::of(listing, tag);
        let mark = all.marks.iter().find(|it| VolumeMark::parse(&it.name).is_none());
        let pointer = all.pointers.iter().find(|it| DiskFile::from_pointer(tag, &it.key).is_none());
        if let Some(broken) = mark.or(pointer) {
            bail!(
                Invalid,
                "the name of {} is a mark of this volume that cannot be read; upgrade banlieue, or delete that file",
                broken.key
            );
        }
        Ok(all)
    }

    pub fn all(&self) -> impl Iterator<Item = &Volume> {
        self.pointers.iter().chain(&self.marks)
    }

    pub fn pointed_at(&self) -> impl Iterator<Item = DiskFile> {
        self.pointers.iter().filter_map(|pointer| DiskFile::from_pointer(self.tag, &pointer.key))
    }
}

/// Gives a migrated volume its marks in `pool`, which the two hosts may share.
pub async fn copy_marks(
    here: &Connection,
    there: &Connection,
    tag: &str,
    pool: &StoragePool,
) -> Result<()> {
    for mark in Marks::checked(&Listing::read(here, |_| false).await?, tag)?.marks {
        unless(ErrorKind::NameTaken, pool.create_empty(there, &mark.name).await)?;
    }
    Ok(())
}

/// The marks and pointers that lead to nothing once `removed` are gone. On storage that two hosts
/// share, a migration's other copy keeps its mark.
pub fn marks_without_file(listing: &Listing, tag: &str, removed: &[Volume]) -> Vec<Volume> {
    let stays =
        |path: &str| listing.file(path).is_some() && removed.iter().all(|it| it.key != path);
    let all = Marks::of(listing, tag);
    let pointed: Vec<_> = all.pointed_at().map(|file| file.path).filter(|it| stays(it)).collect();
    let is_disk = |path: &String| {
        pointed.contains(path) || DiskFile::made_for(tag, path).is_some() && stays(path)
    };
    let pointers = all.pointers.iter().filter(|pointer| {
        DiskFile::from_pointer(tag, &pointer.key).is_some_and(|file| !stays(&file.path))
    });
    let marks =
        all.marks.iter().filter(|mark| !listing.beside(&mark.key).any(|it| is_disk(&it.key)));
    pointers.chain(marks).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAG: &str = "vol0123456789abcdef0";

    #[test]
    fn a_pointer_reads_back_and_only_our_own_names_need_none() {
        let file = DiskFile { path: "/pool/my-copy.img".into(), format: "raw".into() };
        let pointer = format!("/pool/{}", file.pointer_name(TAG));
        assert_eq!(DiskFile::from_pointer(TAG, &pointer), Some(file));
        let format = |end: &str| {
            DiskFile::made_for(TAG, &format!("/pool/banlieue-{TAG}{end}")).map(|file| file.format)
        };
        assert_eq!(
            [".qcow2", "-0a1b.raw", ".s1", ".qcow2.bak"].map(format),
            [Some("qcow2".into()), Some("raw".into()), None, None]
        );
    }
}
