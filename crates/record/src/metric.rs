//! What a benchmark's values mean. A record describes its metrics, so that results can be compared and drawn without
//! knowing the benchmark that produced them.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// A quantity that a benchmark reports at each message size.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Metric {
    /// The name under which a row stores the value, such as `latency`.
    pub key: Cow<'static, str>,
    /// The unit of the values.
    pub unit: Unit,
    /// The direction in which a change is an improvement.
    pub better: Better,
}

/// The unit of a metric. Readers convert other tools' units to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
pub enum Unit {
    /// Microseconds.
    #[serde(rename = "us")]
    #[strum(serialize = "us")]
    Microseconds,
    /// 10^6 bytes per second.
    #[serde(rename = "MB/s")]
    #[strum(serialize = "MB/s")]
    MegabytesPerSecond,
    /// Messages or operations per second.
    #[serde(rename = "1/s")]
    #[strum(serialize = "1/s")]
    PerSecond,
}

/// Whether lower or higher values of a metric are better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Better {
    /// The metric is a cost, such as a time.
    Lower,
    /// The metric is a rate.
    Higher,
}

impl Metric {
    /// The one-way time of a message.
    pub const LATENCY: Self = Self::new("latency", Unit::Microseconds, Better::Lower);
    /// The payload bytes that are moved per second.
    pub const BANDWIDTH: Self = Self::new("bandwidth", Unit::MegabytesPerSecond, Better::Higher);
    /// The messages that all pairs together move per second.
    pub const MESSAGE_RATE: Self = Self::new("message_rate", Unit::PerSecond, Better::Higher);

    /// Defines a metric.
    pub const fn new(key: &'static str, unit: Unit, better: Better) -> Self {
        Self { key: Cow::Borrowed(key), unit, better }
    }
}
