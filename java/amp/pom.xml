<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>ampparity</groupId>
    <artifactId>amp-parity</artifactId>
    <version>0.1.0</version>
    <relativePath>../../pom.xml</relativePath>
  </parent>
  <artifactId>javacpp-amp</artifactId>
  <name>JavaCPP AMP</name>
  <description>Autocast and GradScaler for JavaCPP-PyTorch, equal to torch's bit for bit</description>
</project>
