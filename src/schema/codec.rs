//! Conversion between row structs and Arrow record batches.
//!
//! A [`Cell`] is one column. A struct that is declared with `row!` has the columns of its fields, in order, so nested
//! structs are flattened in the table.

use std::collections::BTreeMap;
use std::sync::Arc;

pub use arrow_array::RecordBatch;
use arrow_array::builder::{ListBuilder, MapBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Float32Type, Int32Type};
use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Date32Array, Float32Array, Float64Array, Int64Array, ListArray,
    MapArray, StringArray, TimestampMicrosecondArray,
};
use chrono::{DateTime, NaiveDate, Utc};

use crate::error::{Classify, ErrorKind, Result};
use crate::geometry::{Pose, Rotation};

/// A column's name, its values, and whether it may hold nulls.
pub type Column = (&'static str, ArrayRef, bool);

/// A type that is stored in one or more columns.
pub trait Columns: Sized {
    /// Appends the columns of `rows` to `columns`. A type without column names of its own uses `name`.
    fn write_columns(name: &'static str, rows: &[&Self], columns: &mut Vec<Column>);

    /// Reads one value from each row of `batch`.
    fn read_columns(name: &'static str, batch: &RecordBatch) -> Result<Vec<Self>>;
}

/// A type that is stored in one column.
pub trait Cell: Sized + 'static {
    /// The Arrow array type of the column.
    type Array: Array + 'static;

    /// Builds the column, with nulls where `cells` has `None`.
    fn encode_array<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> Self::Array;

    /// Returns the value at index `row`, or `None` if it is not a valid value of this type.
    fn decode_value(array: &Self::Array, row: usize) -> Option<Self>;
}

impl<T: Cell> Columns for T {
    fn write_columns(name: &'static str, rows: &[&T], columns: &mut Vec<Column>) {
        columns.push((name, Arc::new(T::encode_array(rows.iter().copied().map(Some))), false));
    }

    fn read_columns(name: &'static str, batch: &RecordBatch) -> Result<Vec<T>> {
        let cells = Option::<T>::read_columns(name, batch)?.into_iter();
        cells
            .collect::<Option<_>>()
            .or_kind(ErrorKind::InvalidStore, || format!("required column `{name}` is missing or has nulls"))
    }
}

impl<T: Cell> Columns for Option<T> {
    fn write_columns(name: &'static str, rows: &[&Self], columns: &mut Vec<Column>) {
        columns.push((name, Arc::new(T::encode_array(rows.iter().map(|row| row.as_ref()))), true));
    }

    fn read_columns(name: &'static str, batch: &RecordBatch) -> Result<Vec<Self>> {
        // A part written before the column existed reads as nulls.
        let Some(column) = batch.column_by_name(name) else {
            return Ok((0..batch.num_rows()).map(|_| None).collect());
        };
        let describe_error = || format!("column `{name}` of type {} has an invalid type or value", column.data_type());
        let array: &T::Array = column.as_any().downcast_ref().or_kind(ErrorKind::InvalidStore, describe_error)?;
        let mut cells = Vec::with_capacity(array.len());
        for row in 0..array.len() {
            cells.push(if array.is_null(row) {
                None
            } else {
                Some(T::decode_value(array, row).or_kind(ErrorKind::InvalidStore, describe_error)?)
            });
        }
        Ok(cells)
    }
}

/// Implements [`Cell`] from an encoding and a decoding expression.
macro_rules! cell {
    ($type:ty, $array:ty, |$value:ident| $encode:expr, |$stored:ident| $decode:expr) => {
        impl $crate::schema::codec::Cell for $type {
            type Array = $array;

            fn encode_array<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> $array {
                cells.map(|cell| cell.map(|$value| $encode)).collect()
            }

            fn decode_value(array: &$array, row: usize) -> Option<Self> {
                let $stored = array.value(row);
                $decode
            }
        }
    };
}

/// Implements [`Cell`] for enums that are stored as text, through their `name` and `from_name` methods.
macro_rules! text_cells {
    ($($type:ty),+) => {
        $($crate::schema::codec::cell!($type, arrow_array::StringArray, |v| v.name(), |s| <$type>::from_name(s));)+
    };
}

cell!(String, StringArray, |v| v, |s| Some(s.to_owned()));
cell!(Arc<str>, StringArray, |v| v, |s| Some(s.into()));
cell!(Vec<u8>, BinaryArray, |v| v, |s| Some(s.to_vec()));
cell!(bool, BooleanArray, |v| *v, |s| Some(s));
cell!(f32, Float32Array, |v| *v, |s| Some(s));
cell!(f64, Float64Array, |v| *v, |s| Some(s));
cell!(i64, Int64Array, |v| *v, |s| Some(s));
// Counts are stored signed, because SQL engines refuse a negative difference of unsigned columns.
cell!(u32, Int64Array, |v| i64::from(*v), |s| s.try_into().ok());
cell!(NaiveDate, Date32Array, |v| Date32Type::from_naive_date(*v), |s| Date32Type::to_naive_date_opt(s));

impl Cell for DateTime<Utc> {
    type Array = TimestampMicrosecondArray;

    fn encode_array<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> Self::Array {
        cells.map(|cell| cell.map(DateTime::timestamp_micros)).collect::<Self::Array>().with_timezone("UTC")
    }

    fn decode_value(array: &Self::Array, row: usize) -> Option<Self> {
        DateTime::from_timestamp_micros(array.value(row))
    }
}

/// Implements [`Cell`] for lists of a primitive type, given with its Arrow type.
macro_rules! list_cell {
    ($type:ty, $arrow_type:ty) => {
        impl Cell for Vec<$type> {
            type Array = ListArray;

            fn encode_array<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ListArray {
                let lists = cells.map(|cell| Some(cell?.iter().copied().map(Some)));
                ListArray::from_iter_primitive::<$arrow_type, _, _>(lists)
            }

            fn decode_value(array: &ListArray, row: usize) -> Option<Self> {
                let list = array.value(row);
                let values = list.as_primitive_opt::<$arrow_type>()?;
                (values.null_count() == 0).then(|| values.values().to_vec())
            }
        }
    };
}

list_cell!(f32, Float32Type);
list_cell!(i32, Int32Type);

impl Cell for Vec<String> {
    type Array = ListArray;

    fn encode_array<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ListArray {
        let mut builder = ListBuilder::new(StringBuilder::new());
        builder.extend(cells.map(|cell| Some(cell?.iter().map(Some))));
        builder.finish()
    }

    fn decode_value(array: &ListArray, row: usize) -> Option<Self> {
        Some(iter_strings(array.values(), array.value_offsets(), row)?.collect())
    }
}

impl Cell for BTreeMap<String, String> {
    type Array = MapArray;

    fn encode_array<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> MapArray {
        let mut builder = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
        for cell in cells {
            for (key, value) in cell.into_iter().flatten() {
                builder.keys().append_value(key);
                builder.values().append_value(value);
            }
            builder.append(cell.is_some()).expect("key and value counts are equal");
        }
        builder.finish()
    }

    fn decode_value(array: &MapArray, row: usize) -> Option<Self> {
        let offsets = array.value_offsets();
        Some(iter_strings(array.keys(), offsets, row)?.zip(iter_strings(array.values(), offsets, row)?).collect())
    }
}

/// Returns the strings in one `row` of a list or map column.
fn iter_strings(values: &ArrayRef, offsets: &[i32], row: usize) -> Option<impl Iterator<Item = String>> {
    let values = values.as_string_opt::<i32>()?;
    Some((offsets[row]..offsets[row + 1]).map(|index| values.value(index as usize).to_owned()))
}

/// Declares a row struct. Each field is followed by `=> "column"`, or by `=> ""` if its type has its own column names.
macro_rules! row {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident $(<$generic:ident>)? {
            $($(#[$doc:meta])* $field:ident: $type:ty => $column:literal),+ $(,)?
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        $vis struct $name $(<$generic>)? { $($(#[$doc])* pub $field: $type),+ }

        impl$(<$generic: $crate::schema::codec::Columns>)? $crate::schema::codec::Columns for $name$(<$generic>)? {
            fn write_columns(_: &'static str, rows: &[&Self], columns: &mut Vec<$crate::schema::codec::Column>) {
                $($crate::schema::codec::Columns::write_columns(
                    $column,
                    &rows.iter().map(|row| &row.$field).collect::<Vec<_>>(),
                    columns,
                );)+
            }

            fn read_columns(_: &'static str, batch: &$crate::schema::codec::RecordBatch) -> $crate::error::Result<Vec<Self>> {
                $(let mut $field = $crate::schema::codec::Columns::read_columns($column, batch)?.into_iter();)+
                let mut rows = Vec::with_capacity(batch.num_rows());
                rows.extend(std::iter::from_fn(|| Some(Self { $($field: $field.next()?),+ })));
                Ok(rows)
            }
        }
    };
}

/// Declares an enum that tables store as text.
macro_rules! text_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $text:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $(#[$meta])*
        pub enum $name { $($(#[$variant_meta])* $variant),+ }

        impl $name {
            /// Every variant, in declaration order.
            pub const ALL: [$name; [$($text),+].len()] = [$(Self::$variant),+];

            /// Returns the value that tables store.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }

            /// Parses the value that tables store.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.into_iter().find(|variant| variant.name() == name)
            }
        }

        $crate::schema::codec::text_cells!($name);
    };
}

pub(crate) use {cell, row, text_cells, text_enum};

row! {
    struct FlatPose {
        x: f64 => "x",
        y: f64 => "y",
        z: f64 => "z",
        qw: f64 => "qw",
        qx: f64 => "qx",
        qy: f64 => "qy",
        qz: f64 => "qz",
    }
}

impl Columns for Pose {
    fn write_columns(name: &'static str, rows: &[&Pose], columns: &mut Vec<Column>) {
        let flatten_pose = |pose: &&Pose| {
            let (t, q) = (pose.translation, pose.rotation);
            FlatPose { x: t.x, y: t.y, z: t.z, qw: q.w, qx: q.i, qy: q.j, qz: q.k }
        };
        let flat_poses: Vec<FlatPose> = rows.iter().map(flatten_pose).collect();
        FlatPose::write_columns(name, &flat_poses.iter().collect::<Vec<_>>(), columns);
    }

    fn read_columns(name: &'static str, batch: &RecordBatch) -> Result<Vec<Pose>> {
        let build_pose = |flat: FlatPose| {
            // Normalizing the quaternion again would change its last bits at every compaction.
            let rotation = Rotation::new_unchecked(nalgebra::Quaternion::new(flat.qw, flat.qx, flat.qy, flat.qz));
            Pose::from_parts([flat.x, flat.y, flat.z].into(), rotation)
        };
        Ok(FlatPose::read_columns(name, batch)?.into_iter().map(build_pose).collect())
    }
}

/// Converts `rows` to one Arrow record batch.
pub fn encode_rows<T: Columns>(rows: &[T]) -> Result<RecordBatch> {
    let mut columns = Vec::new();
    T::write_columns("", &rows.iter().collect::<Vec<_>>(), &mut columns);
    RecordBatch::try_from_iter_with_nullable(columns).or_kind(ErrorKind::Internal, || "cannot encode rows")
}

/// Converts `batch` to rows. Columns that `T` does not have are ignored, and missing optional columns are null.
pub fn decode_rows<T: Columns>(batch: &RecordBatch) -> Result<Vec<T>> {
    T::read_columns("", batch)
}

/// Returns the names of the columns of `T`, in order.
pub fn list_column_names<T: Columns>() -> Vec<&'static str> {
    let mut columns = Vec::new();
    T::write_columns("", &[], &mut columns);
    columns.into_iter().map(|(name, ..)| name).collect()
}
