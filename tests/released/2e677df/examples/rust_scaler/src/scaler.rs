//! torch's GradScaler for float32 gradients. It knows nothing of the protocol.

use std::collections::HashMap;

pub type Outcome<T = ()> = Result<T, &'static str>;

/// What a checkpoint holds.
#[derive(Clone, Copy)]
pub struct State {
    /// A double until the scaler starts; from then on always a float32's value.
    pub scale: f64,
    pub growth_factor: f64,
    pub backoff_factor: f64,
    pub growth_interval: i64,
    pub growth_tracker: i64,
}

pub trait Optimizer {
    /// Different for each optimizer ever made.
    fn id(&self) -> usize;
    fn for_each_gradient(&mut self, visit: impl FnMut(&mut [f32]));
    fn step(&mut self);
}

/// What is known of an optimizer from its unscaling until the next update.
struct Check {
    /// None if it had no gradients.
    overflowed: Option<bool>,
    stepped: bool,
}

pub struct Scaler {
    pub state: State,
    pub enabled: bool,
    started: bool,
    checks: HashMap<usize, Check>,
}

impl Scaler {
    pub fn new(state: State, enabled: bool) -> Outcome<Self> {
        let valid = state.growth_factor > 1.0 && state.backoff_factor < 1.0;
        if enabled && !valid {
            return Err("the growth factor must be above 1, and the backoff factor below 1");
        }
        Ok(Self { state, enabled, started: false, checks: HashMap::new() })
    }

    pub fn get_scale(&self) -> f64 {
        if self.enabled {
            self.state.scale
        } else {
            1.0
        }
    }

    /// Starts the scaler, and returns what to multiply the loss by.
    pub fn loss_factor(&mut self) -> f32 {
        self.started = true;
        self.set_scale(self.state.scale);
        self.get_scale() as f32
    }

    pub fn unscale(&mut self, optimizer: &mut impl Optimizer) -> Outcome {
        if !self.enabled {
            return Ok(());
        }
        self.require_started()?;
        if self.checks.contains_key(&optimizer.id()) {
            return Err("this optimizer is already unscaled");
        }
        let inverse = (1.0 / self.state.scale) as f32;
        let mut overflowed = None;
        optimizer.for_each_gradient(|gradient| {
            *overflowed.get_or_insert(false) |= gradient.iter().any(|value| !value.is_finite());
            gradient.iter_mut().for_each(|value| *value *= inverse);
        });
        self.checks.insert(optimizer.id(), Check { overflowed, stepped: false });
        Ok(())
    }

    pub fn step(&mut self, optimizer: &mut impl Optimizer) -> Outcome {
        if !self.enabled {
            optimizer.step();
            return Ok(());
        }
        if !self.checks.contains_key(&optimizer.id()) {
            self.unscale(optimizer)?;
        }
        let check = self.checks.get_mut(&optimizer.id()).expect("it was unscaled");
        if check.stepped {
            return Err("this optimizer has already stepped");
        }
        if !check.overflowed.ok_or("this optimizer has no gradients")? {
            optimizer.step();
        }
        check.stepped = true;
        Ok(())
    }

    pub fn update(&mut self) -> Outcome {
        if !self.enabled {
            return Ok(());
        }
        let findings = self.checks.values().filter_map(|check| check.overflowed);
        let overflowed = findings.reduce(|a, b| a | b).ok_or("no gradient has been checked")?;
        let State { scale, growth_factor, backoff_factor, growth_interval, .. } = self.state;
        self.state.growth_tracker += 1;
        if overflowed {
            self.state.growth_tracker = 0;
            self.set_scale(scale * backoff_factor);
        } else if self.state.growth_tracker == growth_interval {
            self.state.growth_tracker = 0;
            if ((scale * growth_factor) as f32).is_finite() {
                self.set_scale(scale * growth_factor);
            }
        }
        self.checks.clear();
        Ok(())
    }

    pub fn update_to(&mut self, scale: f64) -> Outcome {
        if self.enabled {
            self.require_started()?;
            self.set_scale(scale);
            self.checks.clear();
        }
        Ok(())
    }

    /// A disabled scaler has nothing to save.
    pub fn save(&self) -> Option<State> {
        self.enabled.then_some(self.state)
    }

    pub fn load(&mut self, state: Option<State>) -> Outcome {
        if self.enabled {
            self.state = state.ok_or("this state was saved by a disabled scaler")?;
            self.set_scale(self.state.scale);
        }
        Ok(())
    }

    fn set_scale(&mut self, scale: f64) {
        self.state.scale = if self.started { f64::from(scale as f32) } else { scale };
    }

    fn require_started(&self) -> Outcome {
        self.started.then_some(()).ok_or("no loss has been scaled yet")
    }
}
