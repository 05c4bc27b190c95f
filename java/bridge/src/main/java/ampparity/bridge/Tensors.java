package ampparity.bridge;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Holds the parameters and optimizers that a port is tried on. Every call needs an open scope. */
final class Tensors implements AutoCloseable {
  static final String FIRST_PARAMETER = "p";
  static final String DEVICE = System.getenv().getOrDefault("AMP_PARITY_DEVICE", "cpu");

  private final Map<String, Tensor> parameters = new LinkedHashMap<>();
  private final Map<String, WatchedSgd> optimizers = new LinkedHashMap<>();
  private final Map<String, Integer> steps = new HashMap<>();
  private final Map<String, double[]> steppedOn = new HashMap<>();
  private Tensor buffer;

  Tensors() {
    keep(FIRST_PARAMETER, placed(torch.ones(1), ScalarType.Float), true);
    addToGroup("a", 0, List.of(FIRST_PARAMETER));
  }

  static Tensor of(double[] values, ScalarType dtype) {
    Tensor wide = torch.ones(values.length).to(ScalarType.Double);
    if (values.length > 0) {
      wide.data_ptr_double().put(values);
    }
    return placed(wide, dtype);
  }

  static Tensor ones(long[] shape) {
    return torch.ones(1).squeeze().expand(shape).clone();
  }

  static Tensor placed(Tensor tensor, ScalarType dtype) {
    return tensor.to(new Device(DEVICE), dtype);
  }

  static double[] valuesOf(Tensor tensor) {
    Tensor stored = tensor.is_sparse() ? tensor._values() : tensor;
    double[] values = new double[(int) stored.numel()];
    if (values.length > 0) {
      stored.detach().to(ScalarType.Double).cpu().contiguous().data_ptr_double().get(values);
    }
    return values;
  }

  Tensor parameter(String name) {
    return parameters.get(name);
  }

  WatchedSgd optimizer(String name) {
    return optimizers.get(name);
  }

  void replaceParameter(String name) {
    try (Tensor old = parameters.get(name)) {
      keep(name, torch.ones_like(old), old.requires_grad());
    }
    for (WatchedSgd optimizer : optimizers.values()) {
      optimizer.forget(name);
      optimizer.fillGroups();
    }
  }

  void renewOptimizer(String name, boolean hasMomentum, boolean isFused, int rate) {
    WatchedSgd old = optimizers.get(name);
    old.close(); // first, so that the new one may well get its address
    WatchedSgd renewed = new WatchedSgd(name, this, hasMomentum, isFused, rate);
    renewed.groups.addAll(old.groups);
    renewed.fillGroups();
    optimizers.put(name, renewed);
  }

  void zeroGrad() {
    parameters.values().forEach(parameter -> parameter.mutable_grad().reset());
    dropBuffer();
  }

  void shareBuffer() {
    List<Tensor> shared = new ArrayList<>();
    TensorVector flat = new TensorVector(of(new double[0], ScalarType.Float));
    for (Tensor parameter : parameters.values()) {
      Tensor gradient = parameter.grad();
      if (gradient.defined()
          && gradient.scalar_type().intern() == ScalarType.Float
          && !gradient.is_sparse()) {
        shared.add(parameter);
        flat.push_back(gradient.flatten());
      }
    }
    dropBuffer();
    buffer = torch.cat(flat).retainReference();
    long start = 0;
    for (Tensor parameter : shared) {
      parameter.mutable_grad().put(buffer.narrow(0, start, parameter.numel()).view_as(parameter));
      start += parameter.numel();
    }
  }

  void noteStep(String optimizer, List<String> held) {
    steps.merge(optimizer, 1, Integer::sum);
    try (PointerScope scope = new PointerScope()) {
      for (String name : held) {
        if (parameter(name).grad().defined()) {
          steppedOn.put(name, valuesOf(parameter(name).grad()));
        }
      }
    }
  }

  /**
   * Returns a loss whose gradients are the given ones. No operator in it is subject to autocast.
   */
  Tensor lossWith(Map<String, double[]> gradients) {
    Tensor loss = null;
    for (Map.Entry<String, double[]> entry : gradients.entrySet()) {
      Tensor parameter = parameters.get(entry.getKey());
      boolean isDouble = parameter.scalar_type().intern() == ScalarType.Double;
      Tensor gradient = of(entry.getValue(), isDouble ? ScalarType.Double : ScalarType.Float);
      Tensor term = parameter.mul(gradient.view_as(parameter)).sum();
      loss = loss == null ? term : loss.add(term);
    }
    return loss;
  }

  Tensor modelLoss(double input, List<String> layers) {
    Tensor hidden = of(new double[] {input}, ScalarType.Float);
    for (String name : layers) {
      hidden = torch.matmul(hidden, parameters.get(name)).unsqueeze(0);
    }
    return torch.mse_loss(hidden, torch.full_like(hidden, new Scalar(0.5)));
  }

  void describe(Observation seen) {
    parameters.forEach(
        (name, parameter) -> {
          seen.parameters.put(name, valuesOf(parameter));
          Tensor gradient = parameter.grad();
          if (gradient.defined()) {
            seen.gradients.put(name, valuesOf(gradient));
          }
        });
    seen.buffer = buffer == null ? null : valuesOf(buffer);
    seen.steps.putAll(steps);
    seen.steppedOn.putAll(steppedOn);
    steps.clear();
    steppedOn.clear();
    optimizers.forEach(
        (owner, optimizer) ->
            optimizer.momenta.forEach(
                (name, momentum) -> {
                  String key = owner + "." + name;
                  seen.optimizerState.put(key + ".momentum_buffer", valuesOf(momentum.buffer()));
                  seen.optimizerState.put(key + ".step", new double[] {momentum.steps()});
                }));
  }

  @Override
  public void close() {
    optimizers.values().forEach(WatchedSgd::close);
    dropBuffer();
    parameters.values().forEach(Tensor::close);
  }

  void keep(String name, Tensor parameter, boolean requiresGrad) {
    parameter.set_requires_grad(requiresGrad);
    parameters.put(name, parameter.retainReference());
  }

  void addToGroup(String name, int group, List<String> names) {
    WatchedSgd optimizer =
        optimizers.computeIfAbsent(name, unused -> new WatchedSgd(name, this, false, false, 1));
    if (group < optimizer.groups.size()) {
      optimizer.groups.get(group).addAll(names);
    } else {
      optimizer.groups.add(new ArrayList<>(names));
    }
    optimizer.fillGroups();
  }

  private void dropBuffer() {
    if (buffer != null) {
      buffer.close();
      buffer = null;
    }
  }
}
