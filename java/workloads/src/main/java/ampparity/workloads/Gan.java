package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.Batch;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.List;
import org.bytedeco.javacpp.LongPointer;
import org.bytedeco.pytorch.BatchNorm2dImpl;
import org.bytedeco.pytorch.BatchNormOptions;
import org.bytedeco.pytorch.Conv2dImpl;
import org.bytedeco.pytorch.ConvTranspose2dImpl;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.LongOptional;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptional;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Turns plain glyphs into bold, grainy ones: a U-Net and a discriminator under one scaler. */
final class Gan extends Module {
  private static final long[] TWO = {2, 2};
  private static final long[] ONE = {1, 1};

  private final Painter generator;
  private final Critic discriminator;
  private final Deque<Tensor> generated = new ArrayDeque<>(); // from one phase to the next

  private Gan(long width) {
    generator = register_module("generator", new Painter(width));
    discriminator = register_module("discriminator", new Critic(width));
  }

  static Workload build(Settings settings, Device device) {
    Gan model = new Gan(settings.isFull() ? 32 : 4);
    model.to(device, false);
    Adam.Options options = Adam.Options.adam().withBetas(0.5, 0.999);
    List<Workload.Phase> phases =
        List.of(
            Workload.Phase.of(
                "generator",
                model.generator,
                Workload.adam(model.generator, 2e-3, options, settings),
                model::generatorLoss),
            Workload.Phase.of(
                "discriminator",
                model.discriminator,
                Workload.adam(model.discriminator, 2e-3, options, settings),
                model::discriminatorLoss));
    long batchSize = settings.isFull() ? 16 : 4;
    return new Workload(
        model, glyphs(5 * batchSize - 1, settings.isFull() ? 32 : 8), batchSize, phases);
  }

  private static Batch glyphs(long count, long side) {
    Tensor plain = torch.rand(count, 1, 4, 4).round();
    for (long dimension : new long[] {2, 3}) {
      plain = plain.repeat_interleave(side / 4, new LongOptional(dimension), new LongOptional());
    }
    Tensor bold = torch.maximum(plain, torch.roll(plain, new long[] {1}, 3));
    Tensor grainy = bold.sub(new Scalar(0.5)).add(torch.randn_like(bold), new Scalar(0.25));
    return new Batch(plain.sub(new Scalar(0.5)), grainy);
  }

  private Tensor generatorLoss(Batch batch) {
    Tensor painted = generator.paint(batch.inputs());
    generated.add(painted.detach());
    Verdict fake = discriminator.judge(painted);
    Verdict real = discriminator.judge(batch.labels());
    Tensor features =
        torch
            .l1_loss(fake.fine(), real.fine().detach())
            .add(torch.l1_loss(fake.coarse(), real.coarse().detach()));
    return torch.l1_loss(painted, batch.labels()).add(features.mul(new Scalar(0.05)));
  }

  /** The generated image is what is detached. Detaching the verdict would teach it nothing. */
  private Tensor discriminatorLoss(Batch batch) {
    Tensor real = against(0.9, discriminator.judge(batch.labels()));
    return real.add(against(0.1, discriminator.judge(generated.remove()))).div(new Scalar(2));
  }

  private static Tensor against(double label, Verdict verdict) {
    Tensor logits = verdict.logits().to(ScalarType.Float);
    return torch.binary_cross_entropy_with_logits(
        logits, torch.full_like(logits, new Scalar(label)));
  }

  private static Conv2dImpl convolution(long inputs, long outputs) {
    return new Conv2dImpl(inputs, outputs, new LongPointer(4, 4));
  }

  private static ConvTranspose2dImpl transposed(long inputs, long outputs) {
    return new ConvTranspose2dImpl(inputs, outputs, new LongPointer(4, 4));
  }

  private static Tensor halve(Conv2dImpl layer, Tensor image) {
    return torch.conv2d(image, layer.weight(), new TensorOptional(layer.bias()), TWO, ONE, ONE, 1);
  }

  private static Tensor enlarge(ConvTranspose2dImpl layer, Tensor image) {
    return torch.conv_transpose2d(
        image,
        layer.weight(),
        new TensorOptional(layer.bias()),
        TWO,
        ONE,
        new long[] {0, 0},
        1,
        ONE);
  }

  private record Verdict(Tensor logits, Tensor fine, Tensor coarse) {}

  /** Both networks start by halving the image twice. */
  private static class Encoder extends Module {
    private final Conv2dImpl down1;
    private final Conv2dImpl down2;
    private final BatchNorm2dImpl downNorm;

    Encoder(long width) {
      down1 = register_module("down1", convolution(1, width));
      down2 = register_module("down2", convolution(width, 2 * width));
      downNorm = register_module("down_norm", new BatchNorm2dImpl(new BatchNormOptions(2 * width)));
    }

    Tensor fine(Tensor image) {
      return torch.leaky_relu(halve(down1, image), new Scalar(0.2));
    }

    Tensor coarse(Tensor fine) {
      return torch.leaky_relu(downNorm.forward(halve(down2, fine)), new Scalar(0.2));
    }
  }

  private static final class Painter extends Encoder {
    private final ConvTranspose2dImpl up1;
    private final BatchNorm2dImpl upNorm;
    private final ConvTranspose2dImpl up2;

    Painter(long width) {
      super(width);
      up1 = register_module("up1", transposed(2 * width, width));
      upNorm = register_module("up_norm", new BatchNorm2dImpl(new BatchNormOptions(width)));
      up2 = register_module("up2", transposed(2 * width, 1));
    }

    Tensor paint(Tensor image) {
      Tensor fine = fine(image);
      Tensor restored = upNorm.forward(enlarge(up1, coarse(fine))).relu();
      return enlarge(up2, torch.cat(new TensorVector(restored, fine), 1)).tanh();
    }
  }

  private static final class Critic extends Encoder {
    private final Conv2dImpl head;

    Critic(long width) {
      super(width);
      head = register_module("head", convolution(2 * width, 1));
    }

    Verdict judge(Tensor image) {
      Tensor fine = fine(image);
      Tensor coarse = coarse(fine);
      return new Verdict(halve(head, coarse), fine, coarse);
    }
  }
}
