//! Finds images that were cut short, by comparing their length with what their own tables say.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{Format, ImageFile};

const SECTOR: u64 = 512;
/// The bits of a qcow2 table entry that hold an offset in the file.
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const IS_COMPRESSED: u64 = 1 << 62;
const IS_ZERO: u64 = 1;
const IS_CORRUPT: u64 = 1 << 1;
const HAS_SUBCLUSTERS: u64 = 1 << 4;
/// QEMU opens no image with a larger table.
const LARGEST_TABLE: u64 = 32 << 20;

/// `is_verified` says that the file has the checksum which its source gives. Some raw disks are
/// published without their empty end, so that settles it for all but a qcow2.
pub fn check(image: &ImageFile, is_verified: bool) -> Result<(), String> {
    let source = Source { file: image.as_file(), length: image.length };
    let outcome = match image.format {
        Format::Qcow2 => source.check_qcow2(),
        Format::Raw if !is_verified => source.check_partitions(),
        Format::Iso if !is_verified => source.check_iso(),
        // The members of an OVA are measured when it is opened.
        Format::Raw | Format::Iso | Format::Ova => Ok(()),
    };
    let remedy = match image.format {
        Format::Qcow2 => "check it with qemu-img check",
        _ => "if it is published like that, give its checksum",
    };
    outcome.map_err(|fault| match fault {
        Fault::Short(needed) => format!(
            "the image is cut short: it has {} bytes, and refers to at least {needed}; {remedy}",
            image.length
        ),
        Fault::Damaged => format!("the image is damaged; {remedy}"),
        Fault::Unreadable(error) => format!("cannot read the image: {error}"),
    })
}

#[derive(Debug)]
enum Fault {
    /// With the length that it should have at least.
    Short(u64),
    Damaged,
    Unreadable(io::Error),
}

struct Source<'a> {
    file: &'a File,
    length: u64,
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte))
}

impl Source<'_> {
    fn require(&self, start: u64, bytes: u64) -> Result<(), Fault> {
        let end = start.saturating_add(bytes);
        if end > self.length { Err(Fault::Short(end)) } else { Ok(()) }
    }

    fn read(&self, start: u64, bytes: u64) -> Result<Vec<u8>, Fault> {
        if bytes > LARGEST_TABLE {
            return Err(Fault::Damaged);
        }
        self.require(start, bytes)?;
        let mut buffer = vec![0; bytes as usize];
        self.file.read_exact_at(&mut buffer, start).map_err(Fault::Unreadable)?;
        Ok(buffer)
    }

    fn check_partitions(&self) -> Result<(), Fault> {
        let table = self.read(446, 64)?;
        // A file system's boot sector ends like a partition table, and has code in its place.
        if table.chunks(16).any(|entry| entry[0] & 0x7f != 0) {
            return Ok(());
        }
        table.chunks(16).try_for_each(|entry| match entry[4] {
            0 => Ok(()),
            0xee => self.check_gpt(),
            _ => self.require(
                little_endian(&entry[8..12]) * SECTOR,
                little_endian(&entry[12..16]) * SECTOR,
            ),
        })
    }

    /// A GPT names the sector of its second copy, which is the disk's last.
    fn check_gpt(&self) -> Result<(), Fault> {
        let header = self.read(SECTOR, 40)?;
        if !header.starts_with(b"EFI PART") {
            return Ok(());
        }
        self.require(little_endian(&header[32..40]).saturating_mul(SECTOR), SECTOR)
    }

    fn check_iso(&self) -> Result<(), Fault> {
        let descriptor = self.read(32_768, 132)?;
        let is_primary = descriptor[0] == 1;
        let blocks = little_endian(&descriptor[80..84]);
        let block = little_endian(&descriptor[128..130]);
        if is_primary { self.require(0, blocks * block) } else { Ok(()) }
    }

    /// QEMU reads what lies beyond the end of the file as zeros, and so notices nothing. The layout
    /// is that of docs/interop/qcow2 in its source.
    fn check_qcow2(&self) -> Result<(), Fault> {
        let header = self.read(0, 80)?;
        let field = |offset: usize, width: usize| big_endian(&header[offset..offset + width]);
        let cluster_bits = field(20, 4);
        let features = if field(4, 4) > 2 { field(72, 8) } else { 0 };
        if !(9..=21).contains(&cluster_bits) || features & IS_CORRUPT != 0 {
            return Err(Fault::Damaged);
        }
        let layout = Layout {
            cluster_bits,
            entry_bytes: if features & HAS_SUBCLUSTERS == 0 { 8 } else { 16 },
            disk_bytes: field(24, 8),
        };
        let cluster = layout.cluster();
        if field(60, 4) > 0 {
            // The table of snapshots.
            self.require(field(64, 8), 1)?;
        }
        for entry in self.read(field(48, 8), field(56, 4) * cluster)?.chunks(8) {
            // A block of reference counts.
            self.require(big_endian(entry) & OFFSET, cluster)?;
        }
        let mut tables = HashSet::new();
        for (index, entry) in (0u64..).zip(self.read(field(40, 8), field(36, 4) * 8)?.chunks(8)) {
            let table = big_endian(entry) & OFFSET;
            if table == 0 {
                continue;
            }
            // No sound image has tables that overlap, and they could make this walk take days.
            if !table.is_multiple_of(cluster) || !tables.insert(table) {
                return Err(Fault::Damaged);
            }
            let entries = self.read(table, cluster)?;
            let first = index * (cluster / layout.entry_bytes);
            for (number, entry) in (first..).zip(entries.chunks(layout.entry_bytes as usize)) {
                self.require(0, layout.end_of_data(number, entry))?;
            }
        }
        Ok(())
    }
}

struct Layout {
    cluster_bits: u64,
    /// The size of an entry in a second-level table.
    entry_bytes: u64,
    disk_bytes: u64,
}

impl Layout {
    fn cluster(&self) -> u64 {
        1 << self.cluster_bits
    }

    /// How long the file must be to hold the data of the disk's cluster `number`.
    fn end_of_data(&self, number: u64, entry: &[u8]) -> u64 {
        let descriptor = big_endian(&entry[..8]);
        let cluster = self.cluster();
        if descriptor & IS_COMPRESSED != 0 {
            let offset_bits = 62 - (self.cluster_bits - 8);
            let start = descriptor & ((1 << offset_bits) - 1);
            let more_sectors = (descriptor & (IS_COMPRESSED - 1)) >> offset_bits;
            // The data may end anywhere in its last sector.
            return start.max((start / SECTOR + more_sectors) * SECTOR) + 1;
        }
        let stored = match entry.get(12..16) {
            // One bit for each 32nd of the cluster says whether that has data.
            Some(bits) => u64::from(64 - big_endian(bits).leading_zeros()) * (cluster / 32),
            None if descriptor & IS_ZERO != 0 => 0,
            None => cluster,
        };
        let stored = stored.min(self.disk_bytes.saturating_sub(number.saturating_mul(cluster)));
        match descriptor & OFFSET {
            start if start > 0 && stored > 0 => start + stored,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(length: usize, parts: &[(usize, &[u8])]) -> Vec<u8> {
        let mut bytes = vec![0; length];
        parts
            .iter()
            .for_each(|(offset, part)| bytes[*offset..][..part.len()].copy_from_slice(part));
        bytes
    }

    fn checked(bytes: &[u8], is_verified: bool) -> Result<(), String> {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        check(&ImageFile::inspect(file, Default::default())?, is_verified)
    }

    /// Clusters of 512 bytes: the header, an empty table of counts, both levels of tables, and data.
    fn qcow2() -> Vec<u8> {
        let parts: [(usize, &[u8]); 9] = [
            (0, b"QFI\xfb\0\0\0\x03"),
            (23, &[9]),
            (30, &[8]),
            (39, &[1]),
            (46, &[4]),
            (54, &[2]),
            (59, &[1]),
            (1030, &[6]),
            (1542, &[8]),
        ];
        bytes(2560, &parts)
    }

    #[test]
    fn a_missing_last_byte_is_noticed_and_a_checksum_excuses_it_only_outside_a_qcow2() {
        let signature: (usize, &[u8]) = (510, b"\x55\xaa");
        let mbr = bytes(2048, &[signature, (450, &[0x83]), (454, &[1]), (458, &[3])]);
        let gpt = bytes(2048, &[signature, (450, &[0xee]), (512, b"EFI PART"), (544, &[3])]);
        let iso = bytes(20 * 2048, &[(32_768, b"\x01CD001"), (32_848, &[20]), (32_897, &[8])]);
        for (whole, is_excused) in [(mbr, true), (gpt, true), (iso, true), (qcow2(), false)] {
            let cut = &whole[..whole.len() - 1];
            assert_eq!(checked(&whole, false), Ok(()));
            assert!(checked(cut, false).unwrap_err().contains("cut short"));
            assert_eq!(checked(cut, true).is_ok(), is_excused);
        }
    }

    #[test]
    fn a_damaged_qcow2_is_checked_without_a_panic() {
        let samples = [qcow2()];
        let mutants = banlieue_lab::fuzz::mutants(&samples).take(3000);
        let passed = mutants.filter(|image| checked(image, false).is_ok()).count();
        assert!((1..3000).contains(&passed));
    }
}
