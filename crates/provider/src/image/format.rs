//! Tells what an image is from its first bytes, since its name often says something else. Pure.

/// As far as an ISO's first volume descriptor.
pub const HEAD: usize = 32_774;

/// Formats that QEMU knows and we do not take. Some can name files of the host.
const FOREIGN: [(usize, &[u8], &str); 10] = [
    (0, b"KDMV", "a VMDK disk"),
    (0, b"COWD", "a VMDK disk"),
    (0, b"# Disk Descriptor", "a VMDK descriptor"),
    (0, b"QED\0", "a QED disk"),
    (0, b"vhdxfile", "a VHDX disk"),
    (0, b"conectix", "a VHD disk"),
    (0, b"LUKS", "an encrypted disk"),
    (64, b"\x7f\x10\xda\xbe", "a VDI disk"),
    (0, b"PK\x03\x04", "a zip archive"),
    (0, b"<", "a web page"),
];
const HAS_DATA_FILE: u64 = 1 << 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Qcow2,
    Raw,
    Iso,
    Ova,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Qcow2 => "qcow2",
            Self::Raw => "raw",
            Self::Iso => "iso",
            Self::Ova => "ova",
        }
    }

    pub(super) fn of(head: &[u8]) -> Result<Self, String> {
        let has = |offset: usize, magic: &[u8]| {
            head.get(offset..).is_some_and(|rest| rest.starts_with(magic))
        };
        let refuse = |what: &str| {
            Err(format!("the file is {what}; give a qcow2, a raw disk, an ISO or an OVA"))
        };
        let foreign = FOREIGN.iter().find(|(offset, magic, _)| has(*offset, magic));
        match foreign {
            _ if has(0, b"QFI\xfb") => check_qcow2(head)
                .map(|()| Self::Qcow2)
                .map_err(|fault| format!("the qcow2 {fault}; flatten it with qemu-img convert")),
            Some((_, _, what)) => refuse(what),
            None if has(257, b"ustar") => Ok(Self::Ova),
            None if has(32_769, b"CD001") => Ok(Self::Iso),
            None if has(510, b"\x55\xaa") => Ok(Self::Raw),
            None if head.is_empty() => refuse("empty"),
            None if String::from_utf8_lossy(head).to_lowercase().contains("<html") => {
                refuse("a web page")
            }
            None => refuse("of no known format, and has no partition table"),
        }
    }
}

fn check_qcow2(head: &[u8]) -> Result<(), &'static str> {
    let field = |offset: usize, width: usize| -> Result<u64, &str> {
        let bytes = head.get(offset..offset + width).ok_or("is cut short")?;
        Ok(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    };
    match field(4, 4)? {
        version if !(2..=3).contains(&version) => Err("is of an unknown version"),
        _ if field(8, 8)? != 0 => Err("names a backing file, which would be read from the host"),
        3 if field(72, 8)? & HAS_DATA_FILE != 0 => {
            Err("names a data file, which would be read from the host")
        }
        _ if field(32, 4)? != 0 => Err("is encrypted"),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(parts: &[(usize, &[u8])]) -> Result<Format, String> {
        let mut head = vec![0; HEAD];
        parts
            .iter()
            .for_each(|(offset, bytes)| head[*offset..][..bytes.len()].copy_from_slice(bytes));
        Format::of(&head)
    }

    #[test]
    fn a_partition_table_makes_a_raw_disk_only_of_what_is_nothing_else() {
        let table: (usize, &[u8]) = (510, b"\x55\xaa");
        assert_eq!(of(&[table]), Ok(Format::Raw));
        assert_eq!(of(&[table, (32_769, b"CD001")]), Ok(Format::Iso));
        assert!(of(&[table, (0, b"KDMV")]).unwrap_err().contains("VMDK"));
        assert!(of(&[(0, b"\n <!doctype html><HTML>")]).unwrap_err().contains("web page"));
    }

    #[test]
    fn no_damaged_header_passes_with_a_backing_file() {
        let header =
            |offset: u8| [&b"QFI\xfb\0\0\0\x03\0\0\0\0\0\0\0"[..], &[offset], &[0; 88]].concat();
        let samples = [header(0), header(104)];
        let passed: Vec<_> = banlieue_lab::fuzz::mutants(&samples)
            .filter(|head| Format::of(head) == Ok(Format::Qcow2))
            .collect();
        assert!(passed.len() > 500);
        assert!(
            passed.iter().all(|head| head[8..16] == [0; 8] && (head[7] == 2 || head[79] & 4 == 0))
        );
    }

    #[test]
    fn a_qcow2_must_stand_alone() {
        let start: (usize, &[u8]) = (0, b"QFI\xfb\0\0\0\x03");
        assert_eq!(of(&[start]), Ok(Format::Qcow2));
        for (offset, byte, fault) in
            [(14, 1, "backing"), (79, 4, "data file"), (35, 2, "encrypted"), (7, 1, "version")]
        {
            assert!(of(&[start, (offset, &[byte])]).unwrap_err().contains(fault));
        }
        assert!(Format::of(start.1).unwrap_err().contains("cut short"));
    }
}
