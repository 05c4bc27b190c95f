package ampparity.bridge;

import ampparity.amp.GradScaler.State;
import com.google.gson.JsonObject;
import org.bytedeco.pytorch.Tensor;

/** Calls on a port's scaler. */
final class Scaling implements AutoCloseable {
  private final AmpPort port;
  private final Tensors tensors;
  private final boolean hasState;
  private AmpPort.Scaler scaler;
  private boolean enabled;
  private State saved;
  private Tensor loss;

  Scaling(AmpPort port, Tensors tensors, boolean hasState) {
    this.port = port;
    this.tensors = tensors;
    this.hasState = hasState;
  }

  void newScaler(Request request) {
    scaler =
        port.newScaler(
            new AmpPort.Settings(
                request.number("init_scale"),
                request.number("growth_factor"),
                request.number("backoff_factor"),
                request.integer("growth_interval"),
                request.flag("enabled")));
    enabled = request.flag("enabled");
  }

  /** Returns the call's output, or null. */
  JsonObject apply(Request request) {
    switch (request.op()) {
      case "backward" ->
          scaler.scale(tensors.lossWith(request.numbersByName("gradients"))).backward();
      case "step" -> scaler.step(tensors.optimizer(request));
      case "update" -> scaler.update();
      case "unscale" -> scaler.unscale(tensors.optimizer(request));
      case "update_to" -> scaler.update(request.number("scale"));
      case "set_growth_factor" -> scaler.setGrowthFactor(request.number("value"));
      case "set_backoff_factor" -> scaler.setBackoffFactor(request.number("value"));
      case "set_growth_interval" -> scaler.setGrowthInterval(request.integer("value"));
      case "load" -> scaler.load(stateIn(request));
      case "save" -> saved = scaler.state();
      case "restore" -> scaler.load(saved);
      case "backward_loss" -> {
        if (loss != null) {
          scaler.scale(loss).backward();
        }
      }
      case "scale" -> {
        Tensor tensor = Tensors.of(request.numbers("values"), request.dtype());
        return Json.output(scaler.scale(request.flag("scalar") ? tensor.squeeze(0) : tensor));
      }
      case "get_settings" -> {
        return Json.output(
            "float64",
            Json.arrayOf(
                scaler.getGrowthFactor(), scaler.getBackoffFactor(), scaler.getGrowthInterval()));
      }
      case "forward" -> {
        close();
        loss = tensors.modelLoss(request).retainReference();
        return Json.output(loss);
      }
      default -> throw new IllegalArgumentException("Unknown op " + request.op());
    }
    return null;
  }

  void describe(JsonObject observation) {
    if (scaler == null) {
      return;
    }
    observation.add("scale", Json.of(scaler.getScale()));
    // A State cannot be empty, as what a disabled scaler saves in torch is.
    if (hasState && enabled) {
      State state = scaler.state();
      JsonObject json = new JsonObject();
      json.add("scale", Json.of(state.scale()));
      json.add("growth_factor", Json.of(state.growthFactor()));
      json.add("backoff_factor", Json.of(state.backoffFactor()));
      json.addProperty("growth_interval", state.growthInterval());
      json.addProperty("growth_tracker", state.growthTracker());
      observation.add("state", json);
    }
  }

  @Override
  public void close() {
    if (loss != null) {
      loss.close();
      loss = null;
    }
  }

  private static State stateIn(Request request) {
    return new State(
        request.number("scale"),
        request.number("growth_factor"),
        request.number("backoff_factor"),
        request.integer("growth_interval"),
        request.integer("growth_tracker"));
  }
}
