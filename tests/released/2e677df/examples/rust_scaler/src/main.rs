//! Serves the scaler over amp-parity's protocol, with vectors of floats for tensors.

mod scaler;

use scaler::{Optimizer, Outcome, Scaler, State};
use serde_json::{json, Value};
use std::collections::HashMap;

const OFFERS: [&str; 9] = [
    "scaler",
    "unscale",
    "manual-update",
    "setters",
    "state",
    "disabled",
    "parameters",
    "optimizers",
    "set-gradient",
];

struct Parameter {
    values: Vec<f32>,
    gradient: Option<Vec<f32>>,
    frozen: bool,
}

impl Parameter {
    fn ones(length: usize, frozen: bool) -> Self {
        Self { values: vec![1.0; length], gradient: None, frozen }
    }
}

/// SGD at rate 1. It has no settings, so its groups can be one list of names.
struct Sgd<'a> {
    id: usize,
    names: &'a [String],
    parameters: &'a mut HashMap<String, Parameter>,
}

impl Optimizer for Sgd<'_> {
    fn id(&self) -> usize {
        self.id
    }

    fn for_each_gradient(&mut self, mut visit: impl FnMut(&mut [f32])) {
        for name in self.names {
            if let Some(gradient) = &mut self.parameters.get_mut(name).unwrap().gradient {
                visit(gradient);
            }
        }
    }

    fn step(&mut self) {
        for name in self.names {
            let Parameter { values, gradient, .. } = self.parameters.get_mut(name).unwrap();
            values.iter_mut().zip(gradient.iter().flatten()).for_each(|(p, g)| *p -= g);
        }
    }
}

#[derive(Default)]
struct World {
    scaler: Option<Scaler>,
    saved: Option<State>,
    parameters: HashMap<String, Parameter>,
    /// For each optimizer's name: its id, and the names of its parameters.
    optimizers: HashMap<String, (usize, Vec<String>)>,
    last_id: usize,
}

impl World {
    fn scaler(&mut self) -> &mut Scaler {
        self.scaler.as_mut().unwrap()
    }

    fn parameter(&mut self, name: &str) -> &mut Parameter {
        self.parameters.get_mut(name).unwrap()
    }

    fn apply(&mut self, request: &Value, answer: &mut Value) -> Outcome {
        let text = |field: &str| request[field].as_str().unwrap();
        match text("op") {
            "reset" => {
                *self = Self::default();
                self.parameters.insert("p".into(), Parameter::ones(1, false));
                self.optimizers.insert("a".into(), (0, vec!["p".into()]));
            }
            "new_scaler" => {
                let state = read_state(request, "init_scale");
                self.scaler = Some(Scaler::new(state, request["enabled"] == true)?);
            }
            "backward" => {
                let factor = self.scaler().loss_factor();
                for (name, values) in request["gradients"].as_object().unwrap() {
                    let mut scaled: Vec<_> = read_all(values).iter().map(|g| g * factor).collect();
                    let gradient = &mut self.parameter(name).gradient;
                    scaled.iter_mut().zip(gradient.iter().flatten()).for_each(|(g, old)| *g += old);
                    *gradient = Some(scaled);
                }
            }
            "zero_grad" => self.parameters.values_mut().for_each(|p| p.gradient = None),
            op @ ("step" | "unscale") => {
                let (id, names) = &self.optimizers[text("optimizer")];
                let mut sgd = Sgd { id: *id, names, parameters: &mut self.parameters };
                let call = if op == "step" { Scaler::step } else { Scaler::unscale };
                call(self.scaler.as_mut().unwrap(), &mut sgd)?;
            }
            "update" => self.scaler().update()?,
            "update_to" => self.scaler().update_to(read(&request["scale"]))?,
            "collect_garbage" => {}
            "set_growth_factor" => self.scaler().state.growth_factor = read(&request["value"]),
            "set_backoff_factor" => self.scaler().state.backoff_factor = read(&request["value"]),
            "set_growth_interval" => {
                self.scaler().state.growth_interval = request["value"].as_i64().unwrap();
            }
            "get_settings" => {
                let state = self.scaler().state;
                let all = [state.growth_factor, state.backoff_factor, state.growth_interval as f64];
                answer["output"] = json!({"dtype": "float64", "values": all.map(write)});
            }
            "load" => self.scaler().load(Some(read_state(request, "scale")))?,
            "save" => self.saved = self.scaler().save(),
            "restore" => self.scaler.as_mut().unwrap().load(self.saved)?,
            "add_parameters" => {
                let shape = request["shape"].as_array().unwrap();
                let length = shape.iter().map(|size| size.as_u64().unwrap() as usize).product();
                self.last_id += 1;
                let entry = self.optimizers.entry(text("optimizer").into());
                let (_, names) = entry.or_insert((self.last_id, Vec::new()));
                for name in request["names"].as_array().unwrap() {
                    let name = name.as_str().unwrap();
                    let new = Parameter::ones(length, request["frozen"] == true);
                    self.parameters.entry(name.into()).or_insert(new);
                    names.push(name.into());
                }
            }
            "replace_parameter" => {
                let parameter = self.parameter(text("parameter"));
                *parameter = Parameter::ones(parameter.values.len(), parameter.frozen);
            }
            "replace_optimizer" => {
                self.last_id += 1;
                self.optimizers.get_mut(text("optimizer")).unwrap().0 = self.last_id;
            }
            "set_gradient" => {
                self.parameter(text("parameter")).gradient = Some(read_all(&request["values"]));
            }
            "clear_gradient" => self.parameter(text("parameter")).gradient = None,
            op => panic!("{op} was not offered"),
        }
        Ok(())
    }

    fn describe(&self, answer: &mut Value) {
        for (name, parameter) in &self.parameters {
            answer["parameters"][name] = write_all(&parameter.values);
            if let Some(gradient) = &parameter.gradient {
                answer["gradients"][name] = write_all(gradient);
            }
        }
        let Some(scaler) = &self.scaler else { return };
        answer["scale"] = write(scaler.get_scale());
        if let Some(state) = scaler.save() {
            answer["state"] = json!({
                "scale": write(state.scale),
                "growth_factor": write(state.growth_factor),
                "backoff_factor": write(state.backoff_factor),
                "growth_interval": state.growth_interval,
                "growth_tracker": state.growth_tracker,
            });
        }
    }
}

fn read(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| value.as_str().unwrap().parse().unwrap())
}

fn read_all(values: &Value) -> Vec<f32> {
    values.as_array().unwrap().iter().map(|value| read(value) as f32).collect()
}

fn read_state(request: &Value, scale_field: &str) -> State {
    State {
        scale: read(&request[scale_field]),
        growth_factor: read(&request["growth_factor"]),
        backoff_factor: read(&request["backoff_factor"]),
        growth_interval: request["growth_interval"].as_i64().unwrap(),
        growth_tracker: request["growth_tracker"].as_i64().unwrap_or(0),
    }
}

/// Any float may be a string in an answer, so inf, NaN and -0.0 need no case of their own.
fn write(value: f64) -> Value {
    format!("{value:?}").to_lowercase().into()
}

fn write_all(values: &[f32]) -> Value {
    values.iter().map(|&value| write(value.into())).collect()
}

fn main() {
    let mut world = World::default();
    for line in std::io::stdin().lines() {
        let request: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let id = &request["id"];
        if request["op"] == "hello" {
            println!("{}", json!({"id": id, "protocol": 1, "name": "Rust", "offers": OFFERS}));
            continue;
        }
        let mut answer = json!({"id": id, "rejected": false});
        if let Err(message) = world.apply(&request, &mut answer) {
            answer["rejected"] = true.into();
            answer["message"] = message.into();
        }
        world.describe(&mut answer);
        println!("{answer}");
    }
}
