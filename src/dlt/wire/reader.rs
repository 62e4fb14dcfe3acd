//! The ledger's primitive encodings, read in place.

/// Why bytes could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    /// A field, or as many items as a count promises, would run past the end.
    #[error("the payload is cut short")]
    Short,
    /// A bool is neither 0 nor 1, or a varint does not fit 32 bits.
    #[error("a value is out of range")]
    Range,
    /// A variant has a tag that this release does not know, so its end cannot be found.
    #[error("a tag is unknown")]
    UnknownTag,
    /// Proposals are nested too deeply.
    #[error("operations are nested too deeply")]
    TooDeep,
    /// A frame's header announces more than [`MAX_PAYLOAD`](super::MAX_PAYLOAD).
    #[error("the frame is over 2 MiB")]
    Oversized,
}

pub(super) type Result<T> = std::result::Result<T, WireError>;

/// The bytes that are still to be read.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(WireError::Short)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<&'a [u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(WireError::Short)?;
        self.0 = rest;
        Ok(bytes)
    }

    #[inline]
    pub fn get<T: Field>(&mut self) -> Result<T> {
        T::read(self)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<usize> {
        let mut value = 0;
        for shift in [0, 7, 14, 21, 28] {
            let [byte] = *self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map(|fits| fits as usize).or(Err(WireError::Range));
            }
        }
        Err(WireError::Range)
    }

    /// A count of items, each of which takes at least a byte.
    #[inline]
    pub fn count(&mut self) -> Result<usize> {
        let count = self.varint()?;
        if count > self.0.len() { Err(WireError::Short) } else { Ok(count) }
    }

    #[inline]
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.varint()?;
        self.take(len)
    }

    /// A vector of items that are each `N` bytes long.
    #[inline]
    pub fn arrays<const N: usize>(&mut self) -> Result<&'a [[u8; N]]> {
        let count = self.count()?;
        Ok(self.take(count * N)?.as_chunks().0)
    }

    /// What has been read since this reader stood at `start`.
    #[inline]
    pub fn since(&self, start: Self) -> &'a [u8] {
        &start.0[..start.0.len() - self.0.len()]
    }
}

pub(crate) fn write_varint(mut value: usize, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn write_string(text: &[u8], out: &mut Vec<u8>) {
    write_varint(text.len(), out);
    out.extend_from_slice(text);
}

/// A value of fixed length.
pub(super) trait Field: Sized {
    fn read(reader: &mut Reader<'_>) -> Result<Self>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! integer_fields {
    ($($integer:ty),+) => {$(
        impl Field for $integer {
            #[inline]
            fn read(reader: &mut Reader<'_>) -> Result<Self> {
                Ok(Self::from_le_bytes(*reader.array()?))
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }
        }
    )+};
}

integer_fields!(u8, u16, u32);

impl Field for bool {
    #[inline]
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        match reader.get::<u8>()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(WireError::Range),
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl<const N: usize> Field for [u8; N] {
    #[inline]
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.array().copied()
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }
}

/// Declares structs whose fields lie back to back on the wire.
macro_rules! records {
    ($(
        $(#[$meta:meta])*
        pub struct $record:ident { $($(#[$doc:meta])* $name:ident: $kind:ty,)+ }
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $record { $($(#[$doc])* pub $name: $kind,)+ }

        impl $crate::dlt::wire::reader::Field for $record {
            fn read(reader: &mut Reader<'_>) -> Result<Self> {
                Ok(Self { $($name: reader.get()?,)+ })
            }

            fn write(&self, out: &mut Vec<u8>) {
                $($crate::dlt::wire::reader::Field::write(&self.$name, out);)+
            }
        }
    )+};
}
pub(super) use records;
