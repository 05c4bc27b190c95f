package ampparity.bridge;

import ampparity.amp.GradScaler.State;
import ampparity.bridge.Observation.Output;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Calls on a port's scaler. */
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
      AmpPort.Scaler own =
          equals(new NewScaler(65536, 2, 0.5, 2000, true)) ? world.port.newScaler() : null;
      world.scaler =
          own != null
              ? own
              : world.port.newScaler(
                  new AmpPort.Settings(
                      initScale, growthFactor, backoffFactor, growthInterval, enabled));
      world.isEnabled = enabled;
    }

    @Override
    public boolean hasScope() {
      return false;
    }
  }

  record Backward(Map<String, double[]> gradients) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.scale(world.tensors.lossWith(gradients)).backward();
    }
  }

  record Step(String optimizer) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.step(world.tensors.optimizer(optimizer));
    }
  }

  record Update() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.update();
    }
  }

  record Unscale(String optimizer) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.unscale(world.tensors.optimizer(optimizer));
    }
  }

  record UpdateTo(double scale) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.update(scale);
    }
  }

  record Scale(double[] values, ScalarType dtype, boolean scalar) implements ScalerOp {
    @Override
    public void apply(World world) {
      Tensor tensor = Tensors.of(values, dtype);
      world.output = Output.of(world.scaler.scale(scalar ? tensor.squeeze(0) : tensor));
    }
  }

  record SetGrowthFactor(double value) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.setGrowthFactor(value);
    }
  }

  record SetBackoffFactor(double value) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.setBackoffFactor(value);
    }
  }

  record SetGrowthInterval(int value) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.setGrowthInterval(value);
    }
  }

  record GetSettings() implements ScalerOp {
    @Override
    public void apply(World world) {
      AmpPort.Scaler scaler = world.scaler;
      double[] settings = {
        scaler.getGrowthFactor(), scaler.getBackoffFactor(), scaler.getGrowthInterval()
      };
      world.output = new Output(ScalarType.Double, settings, false);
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
      world.scaler.load(
          new State(scale, growthFactor, backoffFactor, growthInterval, growthTracker));
    }
  }

  record Save() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.saved = world.scaler.state();
    }
  }

  record Restore() implements ScalerOp {
    @Override
    public void apply(World world) {
      world.scaler.load(world.saved);
    }
  }

  record Forward(double input, List<String> layers) implements ScalerOp {
    @Override
    public void apply(World world) {
      world.dropLoss();
      world.loss = world.tensors.modelLoss(input, layers).retainReference();
      world.output = Output.of(world.loss);
    }
  }

  record BackwardLoss() implements ScalerOp {
    @Override
    public void apply(World world) {
      if (world.loss != null) {
        world.scaler.scale(world.loss).backward();
      }
    }
  }
}
