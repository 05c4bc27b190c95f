package ampparity.bridge;

import ampparity.amp.GradScaler.State;
import ampparity.bridge.Observation.Output;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** These are the calls on a port's scaler. */
@SuppressWarnings("ArrayRecordComponent") // they are read once, and never compared
sealed interface ScalerOp extends Op {
  record NewScaler(
      double initScale,
      double growthFactor,
      double backoffFactor,
      int growthInterval,
      boolean enabled)
      implements ScalerOp {
    @Override
    public void apply(World world) {
      boolean isDefault = equals(new NewScaler(65536, 2, 0.5, 2000, true));
      AmpPort.Settings settings =
          new AmpPort.Settings(initScale, growthFactor, backoffFactor, growthInterval, enabled);
      if (world.offers.contains("schedule")) {
        world.schedules[world.slot] = world.port.newSchedule(settings);
        return;
      }
      AmpPort.Scaler byDefault = isDefault ? world.port.newScaler() : null;
      world.scalers[world.slot] =
          new World.MadeScaler(
              byDefault != null ? byDefault : world.port.newScaler(settings), enabled);
    }

    @Override
    public boolean hasScope() {
      return false;
    }
  }

  record Advance(boolean foundInf) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.schedules[world.slot].update(foundInf);
    }
  }

  @Features("scaler")
  record Backward(Map<String, double[]> gradients) implements ScalerOp {
    @Override
    public void apply(World world) {
      Tensor loss = world.tensors.lossWith(gradients);
      world.scaled(world.meter == null ? loss : world.meter.marked(loss)).backward();
    }
  }

  @Features("sums")
  record BackwardSum(double first, double second) implements ScalerOp {
    @Override
    public void apply(World world) {
      scaled(world, first).add(scaled(world, second).div(new Scalar(2))).backward();
    }

    private static Tensor scaled(World world, double gradient) {
      return world.scaled(
          world.tensors.lossWith(Map.of(Tensors.FIRST_PARAMETER, new double[] {gradient})));
    }
  }

  record Step(String optimizer) implements ScalerOp {
    @Override
    public void apply(World world) {
      WatchedSgd held = world.tensors.optimizer(optimizer);
      if (held.fused == null) {
        world.scaler().step(held);
      } else {
        world.scaler().stepFused(held.fused);
      }
    }
  }

  record Update() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler().update();
    }
  }

  record Unscale(String optimizer) implements ScalerOp {
    @Override
    public void apply(World world) {
      WatchedSgd held = world.tensors.optimizer(optimizer);
      if (held.fused == null) {
        world.scaler().unscale(held);
      } else {
        world.scaler().unscaleFused(held.fused);
      }
    }
  }

  record UpdateTo(double scale) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler().update(scale);
    }
  }

  @Features("scale-output")
  record Scale(double[] values, ScalarType dtype, boolean scalar) implements ScalerOp {
    @Override
    public void apply(World world) {
      Tensor tensor = Tensors.of(values, dtype);
      world.seen.output = Output.of(world.scaled(scalar ? tensor.squeeze(0) : tensor));
    }
  }

  record SetGrowthFactor(double value) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler().setGrowthFactor(value);
    }
  }

  record SetBackoffFactor(double value) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler().setBackoffFactor(value);
    }
  }

  record SetGrowthInterval(int value) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler().setGrowthInterval(value);
    }
  }

  record GetSettings() implements ScalerOp {
    @Override
    public void apply(World world) {
      AmpPort.Scaler scaler = world.scaler();
      double[] settings = {
        scaler.getGrowthFactor(), scaler.getBackoffFactor(), scaler.getGrowthInterval()
      };
      world.seen.output = new Output(ScalarType.Double, settings, false);
    }
  }

  record Load(
      double scale,
      double growthFactor,
      double backoffFactor,
      int growthInterval,
      int growthTracker)
      implements ScalerOp {
    @Override
    public void apply(World world) {
      world
          .scaler()
          .load(new State(scale, growthFactor, backoffFactor, growthInterval, growthTracker));
    }
  }

  record Save() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.saved = world.scaler().state();
    }
  }

  record Restore() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler().load(world.saved);
    }
  }

  @Features("scalers")
  record SwitchScaler() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.slot = 1 - world.slot;
    }
  }

  @Features("unread")
  record StopReading() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.isRead = false;
    }
  }

  record Read() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.isRead = true;
      world.readScaler(new Observation()); // among repeated calls, nothing else asks
    }
  }

  record Forward(double input, List<String> layers) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.dropLoss();
      world.loss = world.tensors.modelLoss(input, layers).retainReference();
      world.seen.output = Output.of(world.loss);
    }
  }

  record BackwardLoss() implements ScalerOp {
    @Override
    public void apply(World world) {
      if (world.loss != null) {
        world.scaled(world.loss).backward();
      }
    }
  }
}
